"""How much of an SAE's training goes to feeding it from a store.

    python experiments/benchmarks/sae_feeding.py STORE SITE [STEPS]

It times the steps themselves, and what the training thread spends between them. The reading
thread's own CPU time is what the process has used beside that thread, so run it on one thread.
"""

import sys
import time
from unittest import mock

import torch

import credmech as cm
from credmech.sae.training.job import SAEJob

torch.set_num_threads(1)
folder, site, *steps = sys.argv[1:]
step, clocks = SAEJob.step, []


def now():
    return time.perf_counter(), time.process_time() - time.thread_time()


def timed_step(job, batch):
    before = now()
    step(job, batch)
    clocks.append((before, now()))


with mock.patch.object(SAEJob, "step", timed_step):
    cm.train_sae(cm.open_store(folder), site, steps=int(steps[0]) if steps else None)
(began, others_before), (ended, others_after) = clocks[0][0], clocks[-1][1]
stepping = sum(after[0] - before[0] for before, after in clocks)
print(f"{len(clocks)} steps take {stepping:.1f} s")
print(f"Waiting between them: {(ended - began - stepping) / stepping:.1%} of that")
print(f"The reading thread's CPU time: {(others_after - others_before) / stepping:.1%} of that")
