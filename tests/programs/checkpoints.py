"""Jobs that use torch.distributed.checkpoint. Where there is a fault, it is rank 1's."""

import contextlib
import threading
import time

import kit
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

PATH = kit.FOLDER / "saved"


def state():
    return {"model": {f"rank{kit.RANK}": torch.full((1000 * (kit.RANK + 1),), 7.0)}}


class Planner(dcp.DefaultSavePlanner):
    def __init__(self, action=lambda: None):
        super().__init__()
        self.action = action

    def create_local_plan(self):
        self.action()
        return super().create_local_plan()


def saves_and_loads(rank):
    threads = []
    dcp.save(state(), checkpoint_id=PATH, planner=Planner(lambda: time.sleep(0.5 * (rank == 1))))
    planner = Planner(lambda: threads.append(threading.current_thread().name))
    dcp.async_save(
        state(), checkpoint_id=PATH / "again", planner=planner, process_group=dist.new_group()
    ).result()
    loaded = {"model": {f"rank{rank}": torch.zeros(1000 * (rank + 1))}}
    dcp.load(loaded, checkpoint_id=PATH)
    kit.report({"threads": threads, "loaded": loaded["model"][f"rank{rank}"].mean().item()})


def saves_in_a_subprocess(rank):
    mode = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
    dcp.async_save(state(), checkpoint_id=PATH, async_checkpointer_type=mode).result()
    if rank == 0:
        kit.pause("exit")


def planner_blocks(rank):
    dcp.save(state(), checkpoint_id=PATH, planner=Planner(kit.hang if rank == 1 else lambda: None))


def planner_raises(rank):
    def plan():
        if rank == 1:
            raise KeyError("unknown layout")

    with contextlib.suppress(dcp.CheckpointException):
        dcp.save(state(), checkpoint_id=PATH, planner=Planner(plan))
    kit.train_until("end")


def writer_raises(rank):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if rank == 1:
                raise OSError(28, "No space left on device")
            return super().write_data(plan, planner)

    dcp.save(state(), storage_writer=Writer(PATH))


def one_rank_saves(rank):
    if rank == 1:
        dcp.save(state(), checkpoint_id=PATH)
    kit.all_reduce()


def save_races_training(rank):
    """On rank 1 the training thread gets to the group first."""
    planner = Planner(kit.hang if rank == 1 else lambda: None)
    saving = dcp.async_save(state(), checkpoint_id=PATH, planner=planner)
    kit.pause("train")
    kit.all_reduce()
    saving.result()
