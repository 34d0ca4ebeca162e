"""The Faust worker: it feeds a step function from Kafka, and commits what that does exactly once.

`host` runs any `topology`, and `scoring` is the one that runs the engine. To follow a record, read `runner`: it polls
`sources`, hands the batches to the agent in `faust_app`, and gives the step's result to `checkpoint`.
"""
