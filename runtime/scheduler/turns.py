"""A queue whose groups take turns. A group is what one caller submitted, and inside it the order is kept."""

from collections import OrderedDict
from collections.abc import Container, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Group(Generic[Item]):
    __slots__ = ("id", "items", "turn")

    def __init__(self, group_id: int, turn: int) -> None:
        self.id = group_id
        self.turn = turn  # the lowest goes next
        self.items: OrderedDict[int, Item] = OrderedDict()  # by request id; never empty while it is in a queue

    @property
    def first(self) -> Item:
        return next(iter(self.items.values()))


class TurnQueue(Generic[Item]):
    def __init__(self, turns: Iterator[int]) -> None:
        """`turns` counts up from 1. Queues that share it can compare their groups' turns."""
        self._turns = turns
        self.groups: OrderedDict[int, Group[Item]] = OrderedDict()  # by group id, in the order of their turns
        self._group_of: dict[int, Group[Item]] = {}  # by request id

    def __len__(self) -> int:
        return len(self._group_of)

    def __iter__(self) -> Iterator[Item]:
        return (item for group in self.groups.values() for item in group.items.values())

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._group_of

    def add(self, group_id: int, request_id: int, item: Item, *, is_first: bool = False) -> None:
        group = self.groups.get(group_id)
        if group is None:
            group = Group(group_id, next(self._turns))
            self.groups[group_id] = group
        group.items[request_id] = item
        if is_first:
            group.items.move_to_end(request_id, last=False)
        self._group_of[request_id] = group

    def remove(self, request_id: int) -> bool:
        """Returns whether it was here."""
        group = self._group_of.pop(request_id, None)
        if group is None:
            return False
        del group.items[request_id]
        if not group.items:
            del self.groups[group.id]
        return True

    def move_in_group(self, request_id: int, *, to_front: bool) -> None:
        """Does nothing if it is not here."""
        if group := self._group_of.get(request_id):
            group.items.move_to_end(request_id, last=not to_front)

    def next_group(self, skipped: Container[int] = ()) -> Group[Item] | None:
        for group in self.groups.values():
            if group.id not in skipped:
                return group
        return None

    def move_to_back(self, group_id: int) -> None:
        if group := self.groups.get(group_id):
            group.turn = next(self._turns)
            self.groups.move_to_end(group_id)

    def move_to_front(self, group_id: int) -> None:
        self.groups[group_id].turn = -next(self._turns)
        self.groups.move_to_end(group_id, last=False)
