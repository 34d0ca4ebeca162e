"""A genetic search over the same space, as a baseline: tournaments, slot-wise crossover and mutation."""

from random import Random

from lendstream.features.search.search_run import BATCH

POPULATION, TOURNAMENT, MUTATION = 96, 3, 0.5


class GeneticSearch:
    def __init__(self, space, trial, seed):
        self.space, self.trial, self.chance, self.population = space, trial, Random(seed), []

    def step(self):
        founding = len(self.population) < POPULATION
        children = [self.space.draw(self.chance) if founding else self.breed() for _ in range(BATCH)]
        self.trial.evaluate(children)
        everyone = dict.fromkeys(self.population + children)
        self.population = sorted(everyone, key=self.trial.rewards.get, reverse=True)[:POPULATION]

    def moved(self, candidate, move):
        return self.space.neighbours(candidate)[self.space.moves.index(move)] or candidate

    def breed(self):
        child, other = (max(self.chance.sample(self.population, TOURNAMENT), key=self.trial.rewards.get) for _ in "ab")
        for move in [*other.part._asdict().items(), ("versus", other.versus)]:
            if self.chance.random() < 0.5:
                child = self.moved(child, move)
        # A child that is already known is mutated further.
        for _ in range(20):
            if child not in self.trial.rewards and self.chance.random() > MUTATION:
                break
            slot = self.chance.choice([*child.part._fields, "versus"])
            move = self.chance.choice([move for move in self.space.moves if move[0] == slot])
            child = self.moved(child, move)
        return child
