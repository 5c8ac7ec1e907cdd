"""The barrier model, with the Blackwell loop's MMA warp and tensor memory.

An MMA reads the stages of all the cluster's blocks and writes a buffer in each, from its issue
until any later time. Its commit then reaches each block separately.
"""

import itertools
from dataclasses import dataclass

from barrier_model import Barrier, Cluster, Violation

from moefp8.kernels.config import protocol
from moefp8.kernels.config.blackwell_spec import BUFFERS

STARTED, ALLOCATED, FINISHED = range(3)  # the points at which all warps meet


@dataclass
class Buffer:
    full: Barrier
    empty: Barrier
    product: tuple | None = None
    unread: int = 0  # math warps that have yet to read the product


class BlackwellCluster(Cluster):
    def __init__(self, spec, items, steps, random):
        super().__init__(spec, items, steps, random)
        self.leader, self.met, self.on_the_way = self.blocks[0], [0, 0, 0], 0
        counts = self.tensor_arrivals()
        for block in self.blocks:
            block.launched = block.allocated = False
            block.peer_full = [Barrier(block, counts.peer_full) for _ in block.stages]
            block.buffers = [
                Buffer(Barrier(block, counts.buffer_full), Barrier(block, counts.buffer_empty))
                for _ in range(BUFFERS)
            ]
            self.start(block, self.issue(block), allocates=True)
            self.in_flight.append(lambda b=block: setattr(b, "launched", True))

    def tensor_arrivals(self):
        return protocol.tensor_arrivals(self.spec)

    def run(self):
        finished = super().run()
        if self.in_flight or any(block.allocated for block in self.blocks):
            raise Violation("exited with work in flight or tensor memory allocated")
        return finished

    def start(self, block, body, allocates=False):
        def warp():
            yield lambda: block.launched
            yield self.meet(STARTED)
            if allocates:
                if not all(other.launched for other in self.blocks):
                    raise Violation("allocated before the other block was launched")
                block.allocated = True
            yield self.meet(ALLOCATED)
            if not block.allocated:
                raise Violation("read the address of tensor memory that is not allocated")
            yield from body
            yield self.meet(FINISHED)
            if allocates:
                self.free(block)
            block.running -= 1

        block.running += 1
        self.warps.append([warp(), None, 10 ** self.random.uniform(-1, 1)])

    def meet(self, point):
        """A warp's own earlier arrivals land first. Copies, MMAs and commits need not."""
        self.met[point] += 1
        return lambda: self.met[point] == len(self.warps) and not self.on_the_way

    def free(self, block):
        block.allocated = False

    def arrive(self, sender, barrier):
        def land():
            self.on_the_way -= 1
            barrier.signal(1)

        if barrier.block is sender:
            barrier.signal(1)
        else:
            self.on_the_way += 1
            self.in_flight.append(land)

    def turns(self, block):
        """(turn, stage, its parity, buffer, its parity) for each step of each tile."""
        for turn, (stage, parity) in zip(itertools.count(), block.ring(0)):
            yield turn, stage, parity, block.buffers[turn % BUFFERS], turn // BUFFERS % 2

    def issue(self, block):
        for turn, stage, parity, buffer, buffer_parity in self.turns(block):
            yield stage.full.passed(parity)
            if turn % self.steps == 0 and stage.content["tile"] is None:
                return
            peer_full = self.leader.peer_full[turn % self.spec.stages]
            if block is not self.leader:
                self.arrive(block, peer_full)
                continue
            if self.spec.collective:
                yield self.peer_is_loaded(peer_full, parity)
            yield self.may_overwrite(buffer, buffer_parity)
            self.start_product(turn)

    def peer_is_loaded(self, barrier, parity):
        return barrier.passed(parity)

    def may_overwrite(self, buffer, parity):
        return buffer.empty.passed(parity ^ 1)

    def start_product(self, turn):
        item, step = self.items[turn // self.steps], turn % self.steps
        stages = [block.stages[turn % self.spec.stages] for block in self.blocks]
        buffers = [block.buffers[turn % BUFFERS] for block in self.blocks]
        for tile, stage, buffer in zip(item, stages, buffers, strict=True):
            self.check(stage, tile, step)
            if buffer.unread:
                raise Violation("a buffer was overwritten while in use")
            stage.readers += 1
            buffer.product, buffer.unread = None, self.math_warps

        def complete():
            for block, tile, stage, buffer in zip(self.blocks, item, stages, buffers, strict=True):
                self.touch(block)
                stage.readers -= 1
                buffer.product = tile, step
            self.commit(buffers)

        self.in_flight.append(complete)

    def commit(self, buffers):
        self.in_flight += [lambda b=buffer: b.full.signal(1) for buffer in buffers]

    def touch(self, block):
        if not block.allocated:
            raise Violation("used tensor memory that is not allocated")

    def math(self, block):
        for turn, stage, parity, buffer, buffer_parity in self.turns(block):
            step = turn % self.steps
            yield stage.full.passed(parity)
            if step == 0 and (tile := stage.content["tile"]) is None:
                return
            stage.readers += 1
            yield self.product_is_there(buffer, buffer_parity)
            yield
            self.touch(block)
            self.check(stage, tile, step)
            if buffer.product != (tile, step):
                raise Violation("a buffer held the wrong product")
            stage.readers -= 1
            buffer.unread -= 1
            self.release_buffer(block, turn % BUFFERS)
            self.release(block, stage)
            if step == self.steps - 1:
                self.finished.append(tile)

    def product_is_there(self, buffer, parity):
        return buffer.full.passed(parity)

    def release_buffer(self, block, index):
        self.arrive(block, self.leader.buffers[index].empty)
