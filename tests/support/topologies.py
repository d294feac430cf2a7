"""Ways to spread ranks over nodes. A layout is a tuple that gives each rank's node."""

import re
import zlib
from dataclasses import dataclass

ONE_NODE = "1"
ROTATE = "rotate"
USUAL = ("2x2", "2x8", "3+5", "4x2", "8x1", "interleaved")


def numbered(labels):
    """Nodes are numbered in the order of their lowest ranks."""
    numbers = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


@dataclass(frozen=True)
class Topology:
    """A layout at its own size, which also serves as a pattern for groups of other sizes."""

    nodes: tuple

    @classmethod
    def parse(cls, name):
        if name == ONE_NODE:
            return cls((0,))
        if name == "interleaved":
            return cls((0, 1, 0, 2, 1, 0))
        sizes = []
        if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name):
            sizes = int(match[1]) * [int(match[2])]
        elif re.fullmatch(r"[1-9]\d*(\+[1-9]\d*)+", name):
            sizes = list(map(int, name.split("+")))
        if len(sizes) < 2:
            raise ValueError(
                f"{name!r} is no topology. Give two nodes or more as 2x8 (nodes x ranks) or 3+5 "
                f"(each node's ranks), or one of: interleaved, {ROTATE}, {ONE_NODE}"
            )
        return cls(tuple(node for node, size in enumerate(sizes) for _ in range(size)))

    @classmethod
    def for_test(cls, name, test):
        """`rotate` picks by the test's name, so a test gets the same one in every run."""
        return cls.parse(USUAL[zlib.crc32(test.encode()) % len(USUAL)] if name == ROTATE else name)

    def layout(self, size, grows=False):
        """This pattern on `size` ranks, or if the group `grows`, on at least its own number."""
        own = len(self.nodes)
        size = max(size, own) if grows else size
        if list(self.nodes) == sorted(self.nodes):
            labels = [self.nodes[min(round(rank * own / size), own - 1)] for rank in range(size)]
        else:
            labels = [self.nodes[rank % own] for rank in range(size)]
        if len(set(labels)) == 1:
            labels[-1] = self.nodes[-1]
        return numbered(labels)


def members(nodes, node):
    return [rank for rank, its in enumerate(nodes) if its == node]


def relay(nodes, rank, node):
    """The rank that stands for `rank` on `node`: on its own node, itself."""
    there = members(nodes, node)
    return there[members(nodes, nodes[rank]).index(rank) % len(there)]


def neighbours(nodes, rank):
    """A rank's relays, and the ranks that it relays for."""
    return {
        peer
        for peer, node in enumerate(nodes)
        if node != nodes[rank]
        and (relay(nodes, rank, node) == peer or relay(nodes, peer, nodes[rank]) == rank)
    }


def rings(nodes):
    """How many of the link's rings it takes to match one share of the window, at most."""
    most = max(len(neighbours(nodes, rank)) for rank in range(len(nodes)))
    return -(-min(most + 1, 16) // 2)
