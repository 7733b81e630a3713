"""The K/V pool's slots, one per token, and the tree of token runs that lets sequences share them."""

from collections import OrderedDict

import numpy as np

from logitrt.plugins.arrays import Array

_NOTHING = np.empty(0, np.int32)


class Node:
    __slots__ = ("children", "holders", "parent", "slots", "tokens")

    def __init__(self, parent: "Node | None", tokens: Array, slots: Array, holders: int) -> None:
        self.parent = parent
        self.tokens = tokens
        self.slots = slots
        self.holders = holders  # sequences that end here or below
        self.children: dict[int, Node] = {}  # by first token


class PrefixTree:
    """A sequence holds one node, and so the whole path to it. Nodes that nobody holds stay until slots run short."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.root = Node(None, _NOTHING, _NOTHING, 0)
        self._free = np.arange(size - 1, -1, -1, dtype=np.int32)  # a stack
        self._num_free = size
        # Oldest first. A path is released from its tip, so a node always comes after all that hang from it.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._num_idle = 0

    @property
    def available(self) -> int:
        return self._num_free + self._num_idle

    def allocate(self, count: int) -> Array:
        while self._num_free < count:
            self._evict(count - self._num_free)
        self._num_free -= count
        return self._free[self._num_free : self._num_free + count][::-1].copy()

    def free(self, slots: Array) -> None:
        self._free[self._num_free : self._num_free + len(slots)] = slots[::-1]
        self._num_free += len(slots)

    def descend(self, node: Node, tokens: Array) -> tuple[Node, Array]:
        """Moves a hold down from `node` for as long as `tokens` match. Returns the new node and the slots passed."""
        runs, at = [_NOTHING], 0
        while at < len(tokens) and (child := node.children.get(int(tokens[at]))) is not None:
            length = min(len(child.tokens), len(tokens) - at)
            differs = child.tokens[:length] != tokens[at : at + length]
            if differs[first_difference := int(differs.argmax())]:
                length = first_difference
            node = child if length == len(child.tokens) else self._split(node, child, length)
            if not node.holders:
                self._idle.pop(node, None)
                self._num_idle -= length
            node.holders += 1
            runs.append(node.slots)
            at += length
        return node, np.concatenate(runs)

    def append(self, node: Node, tokens: Array, slots: Array) -> Node:
        """Gives `slots` to the tree, below the held node at which `descend` stopped, and moves the hold to them."""
        if not len(tokens):
            return node
        child = node.children[int(tokens[0])] = Node(node, tokens.copy(), slots.copy(), 1)
        return child

    def release(self, node: Node) -> None:
        while node.parent is not None:
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None
                self._num_idle += len(node.slots)
            node = node.parent

    def _split(self, parent: Node, lower: Node, length: int) -> Node:
        """The old node stays the lower half, since sequences point at it."""
        upper = Node(parent, lower.tokens[:length].copy(), lower.slots[:length].copy(), lower.holders)
        lower.parent, lower.tokens, lower.slots = upper, lower.tokens[length:].copy(), lower.slots[length:].copy()
        upper.children[int(lower.tokens[0])] = lower
        parent.children[int(upper.tokens[0])] = upper
        return upper

    def _evict(self, wanted: int) -> None:
        # Only the ends of leaves are evicted, so a shared prefix outlives the tails that hang from it.
        leaf = next(iter(self._idle))
        keep = max(0, len(leaf.slots) - wanted)
        self.free(leaf.slots[keep:])
        self._num_idle -= len(leaf.slots) - keep
        if keep:
            leaf.tokens, leaf.slots = leaf.tokens[:keep], leaf.slots[:keep]
        else:
            assert leaf.parent is not None
            del self._idle[leaf], leaf.parent.children[int(leaf.tokens[0])]
