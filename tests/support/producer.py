"""Stands in for a GEMM that writes a combine's input, and signals it, while the combine runs."""

import contextlib
import threading
import time

import numpy as np

THRESHOLD = 3


class Producer:
    """`x` is all NaN, and every counter is one short, until `running` takes a block's step.

    `output` is what `x` is to hold, with NaN in its unused rows. Blocks that have no other rows are
    never signalled.
    """

    def __init__(self, me, output, block_rows, x=None, dtype="int32"):
        self.me, self.hidden = me, output.shape[-1]
        poison = np.full_like(output, np.nan)
        self.x = me.put(poison) if x is None else x
        me.write(self.x, poison)
        self._output = me.put(output.reshape(-1, self.hidden))
        groups, length = output.shape[:2] if output.ndim == 3 else (1, len(output))
        step = block_rows or length or 1
        blocks = [
            slice(group * length + first, group * length + min(first + step, length))
            for group in range(groups)
            for first in range(0, length, step)
        ]
        used = ~np.isnan(output.astype("float32")).all(-1).ravel()
        self.blocks = {index: rows for index, rows in enumerate(blocks) if used[rows].any()}
        """The rows of each block that has any, by the index of its counter."""
        self._counters = me.put(np.full(len(blocks) + 2, THRESHOLD - 1, "int32"))
        self.counters = self._counters.view(me.dtype(dtype))

    def write(self, rows, values):
        self.x.reshape(-1, self.hidden)[rows] = values

    def finish(self, index):
        rows = self.blocks[index]
        self.write(rows, self._output[rows])
        self._counters[index : index + 1] = THRESHOLD + index % 2

    def pause(self, seconds):
        if self.me.cuda:
            self.me.torch.cuda._sleep(int(seconds * 1.5e9))
        else:
            time.sleep(seconds)

    def shuffled(self, without=None):
        """Finish the blocks late, in no order, and in a few bursts."""
        order = np.random.default_rng(self.me.rank).permutation(list(self.blocks))
        for burst in np.array_split(order, 3):
            self.pause(0.004)
            for index in burst:
                if index != without:
                    self.finish(int(index))

    def reset(self):
        self.x[...] = np.nan
        self._counters[...] = THRESHOLD - 1

    @contextlib.contextmanager
    def running(self, steps=None):
        """Run `steps`, or `shuffled`, beside the block: on a second stream, or else in a thread."""
        steps = steps or self.shuffled
        if self.me.cuda:
            cuda = self.me.torch.cuda
            main, side = cuda.current_stream(), cuda.Stream()
            side.wait_stream(main)
            with cuda.stream(side):
                steps()
            try:
                yield
            finally:
                main.wait_stream(side)
            return
        thread = threading.Thread(target=steps)
        thread.start()
        try:
            yield
        finally:
            thread.join()
