"""A beam search over a running program that has no way to take a move back: each move is a fork."""

import os
from dataclasses import dataclass

import httpx
from e2b import Sandbox

# It stands for a game, a REPL or a browser. Its number is only in its memory.
PROGRAM = "n=1; while read -r move; do echo $((n = n $move)) >answers; done <>moves"
MOVES = ["+3", "*3"]
TARGET, BEAM, DEPTH = 15, 2, 3


@dataclass
class Node:
    sandbox: Sandbox
    path: list[str]
    number: int


def expand(node: Node) -> list[Node]:
    found = []
    for move, child in zip(MOVES, node.sandbox.fork(count=len(MOVES)), strict=True):
        if isinstance(child, Exception):
            raise child
        answer = child.commands.run('echo "$MOVE" >moves; cat answers', envs={"MOVE": move})
        found.append(Node(child, [*node.path, move], int(answer.stdout)))
    return found


api = httpx.Client(
    base_url=os.environ["E2B_API_URL"], headers={"X-API-KEY": os.environ["E2B_API_KEY"]}
)
root = Sandbox.create()
try:
    root.commands.run(f"mkfifo moves answers; ({PROGRAM}) &")
    beam = [Node(root, [], 1)]
    for depth in range(1, DEPTH + 1):
        found = [child for node in beam for child in expand(node)]
        found.sort(key=lambda node: abs(node.number - TARGET))
        print(f"depth {depth}:", *(node.number for node in found))
        # Children outlive their parents.
        for spent in beam + found[BEAM:]:
            spent.sandbox.kill()
        beam = found[:BEAM]
    print("best: 1", *beam[0].path, "=", beam[0].number)
finally:
    ended = api.delete(f"/sandboxes/{root.sandbox_id}/tree").raise_for_status().json()
    print(f"one call ended the last {len(ended['killed'])}")
