"""Three Kafka brokers on loopback, each also a controller, and what an operator can do to their partitions."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kafka import TopicPartition
from kafka.errors import KafkaError

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.simulator.broker import LOOPBACK, QUICK_JVM, LocalBroker, free_port, new_cluster_id
from lendstream.streams.connecting import open_admin
from tests.support.workers import wait_until

NODES = (1, 2, 3)
_PREFERRED_LEADERS = 0
_REPLICATED = {
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    "min.insync.replicas": 2,
}


class Brokers:
    def __init__(self, folder):
        ports, controller_ports = ({node: free_port() for node in NODES} for _ in range(2))
        voters = ",".join(f"{node}@{LOOPBACK}:{port}" for node, port in controller_ports.items())
        self.nodes, cluster_id = {}, new_cluster_id()
        for node, port in ports.items():
            properties = _REPLICATED | {
                "node.id": node,
                "listeners": f"PLAINTEXT://{LOOPBACK}:{port},CONTROLLER://{LOOPBACK}:{controller_ports[node]}",
                "controller.quorum.voters": voters,
            }
            jvm = (*QUICK_JVM, "-Xmx320m")
            self.nodes[node] = LocalBroker(folder / str(node), port, properties, jvm_options=jvm, cluster_id=cluster_id)
        self.address = ",".join(broker.address for broker in self.nodes.values())

    def start(self):
        # None is ready until a majority is up.
        with ThreadPoolExecutor() as pool:
            list(pool.map(LocalBroker.start, self.nodes.values()))

    def kill(self):
        for broker in self.nodes.values():
            broker.kill()

    def wait_until_in_sync(self):
        def in_sync(admin):
            return all(len(row["isr_nodes"]) == len(row["replica_nodes"]) for row in _partitions(admin).values())

        self._until(in_sync, "every replica to be in sync")

    def assign(self, replicas):
        """Moves those partitions to those lists of nodes, and has the first of each list lead."""

        def move(admin):
            found = _partitions(admin)
            if unmoved := {each: nodes for each, nodes in replicas.items() if found[each]["replica_nodes"] != nodes}:
                admin.alter_partition_reassignments(unmoved)
                return False
            admin.elect_leaders(_PREFERRED_LEADERS, raise_errors=False)
            return all(found[each]["leader_id"] == nodes[0] for each, nodes in replicas.items())

        self._until(move, "the partitions to move")

    def partitions(self):
        """Those of Kafka's own topics too, whose leaders are the coordinators."""
        return sorted(self._until(_partitions, "the partitions"))

    def _until(self, condition, what):
        def check():
            # A connection of its own each time, since any broker may just have been away.
            with suppress(KafkaError, UserError), open_admin(KafkaSettings(broker=self.address)) as admin:
                return condition(admin)

        return wait_until(check, what, every_s=0.5)


def _partitions(admin):
    return {
        TopicPartition(topic["name"], row["partition_index"]): row
        for topic in admin.describe_topics()
        for row in topic["partitions"]
    }
