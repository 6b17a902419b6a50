"""Runs what qairt-net-run's flags ask for."""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from qairt._backends.options import RunOptions
from qairt._core.atomic import write_atomically
from qairt._core.errors import ArgumentError, cite, format_count, warn
from qairt._core.progress import track
from qairt._core.tensors import Array, TensorSpec, Values, format_shape
from qairt._formats.input_list import Batch, read_input_list
from qairt._formats.profile_log import ProfileLog
from qairt._formats.result_tree import ResultTree, name_files, report_write_errors
from qairt._formats.text import read_lines
from qairt._runtime.record import ProfilingData, RunRecord, format_place
from qairt._targets.local import LOCAL
from qairt._version import __version__
from qairt.api._load import load
from qairt.api._net_run import flags as parsing
from qairt.api._net_run.flags import parse_names_by_graph, split_items
from qairt.api._runnable import Runnable
from qairt.api.profiler.report import OpTraceReport, ProfilingReport

_SKIP = "__"
_DEFAULT_CACHE_MB = 64


@dataclass
class _Job:
    model: Runnable
    graph: str
    input_list: str
    options: RunOptions
    folder: Path
    inferences: int = 0
    record: RunRecord | None = None
    results: ResultTree | None = None


class _Feed:
    """An input list that can be gone through again, and knows which lines each batch joined."""

    def __init__(self, job: _Job, inputs: Sequence[TensorSpec], flags: argparse.Namespace) -> None:
        self._path, self._inputs = job.input_list, inputs
        self._native = {
            tensor.name: tensor.dtype
            for tensor in inputs
            if job.options.is_native_input(tensor.name)
        }
        self._period = 1 / flags.fps if flags.fps else 0.0
        self._next_start = -math.inf
        self._repeats = job.options.schedule.repeats
        self._max_kept, self._max_bytes = _read_cache_limits(flags)
        self._kept: list[Batch] | None = None
        self._fills: list[tuple[int, int]] = []
        self._multiplier = job.options.engine.batch_multiplier
        self._unparted: set[str] = set()

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for batch in self._kept or self._read():
            if self._period:
                time.sleep(max(self._next_start - time.monotonic(), 0))
                self._next_start = time.monotonic() + self._period
            yield batch.arrays

    def _read(self) -> Iterator[Batch]:
        kept: list[Batch] | None = [] if self._repeats else None
        size = 0
        for index, batch in enumerate(read_input_list(self._path, self._inputs, self._native)):
            self._fills[index : index + 1] = [(batch.lines, batch.slots)]
            size += sum(array.nbytes for array in batch.arrays.values())
            if kept is None or index >= self._max_kept or size > self._max_bytes:
                kept = None
            else:
                kept.append(batch)
            yield batch
        self._kept = kept

    def split_by_line(self, index: int, outputs: Values) -> Iterator[Values]:
        """Part an inference's outputs as its inputs were joined."""
        lines, slots = self._fills[index % len(self._fills)]
        if slots == 1:
            yield outputs
            return
        parts = {name: self._split(name, array, slots) for name, array in outputs.items()}
        for line in range(lines):
            yield {name: parts[name][line] for name in outputs}

    def _split(self, name: str, array: Array, slots: int) -> Sequence[Array]:
        batch = (self._inputs[0].shape or (1,))[0]
        # With a multiplier, dimension 0 of every output is that many runs of the graph.
        if array.ndim and (len(array) == batch or not self._multiplier % slots):
            return np.split(array, slots)
        if name not in self._unparted:
            self._unparted.add(name)
            warn(
                f"Output {name!r} {format_shape(array.shape)} does not begin with the batch of "
                f"{batch}, so each line's result holds that of the whole batch. For one result a "
                "line, convert the model with batch=1."
            )
        return [array] * slots


def _read_cache_limits(flags: argparse.Namespace) -> tuple[float, float]:
    """Say how many batches, and how many bytes, may stay in memory between rounds."""
    sets, megabytes = flags.max_input_cache_tensor_sets, flags.max_input_cache_size_mb
    if sets is not None:
        return math.inf if sets < 0 else sets, math.inf
    return math.inf, (_DEFAULT_CACHE_MB if megabytes is None else megabytes) * 2**20


def run(flags: argparse.Namespace) -> None:
    backend, library = parsing.parse_backend(flags.backend)
    fields = parsing.make_execution_fields(flags, backend)
    folder = Path(flags.output_dir)
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(load(path)) for path in parsing.list_model_paths(flags)]
        jobs = _make_jobs(flags, models, fields, library)
        # Whatever cannot be loaded fails before anything is written.
        feeds = [_Feed(job, _load_job(job, flags), flags) for job in jobs]
        with report_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            log = None
            if jobs[0].options.profiling_level:
                log = stack.enter_context(ProfileLog(folder / "qnn-profiling-data_0.log"))
        finished = False
        try:
            for job, feed in zip(jobs, feeds, strict=True):
                _execute(job, feed, log)
            finished = True
        finally:
            metadata = yaml.safe_dump(_describe_jobs(jobs, finished), sort_keys=False)
            write_atomically(folder / "execution_metadata.yaml", metadata)


def _make_jobs(
    flags: argparse.Namespace,
    models: Sequence[Runnable],
    fields: dict[str, Any],
    library: Path | None,
) -> list[_Job]:
    owners = {graph: model for model in models for graph in model.graph_names}
    graphs = [graph for model in models for graph in model.graph_names]
    if len(owners) < len(graphs):
        raise ArgumentError(
            f"The models' graphs are named {cite(graphs)}, and each needs a folder of its own. "
            "Run those of one name separately."
        )
    lists = split_items(flags.input_list)
    if len(lists) != len(graphs) or set(lists) == {_SKIP}:
        raise ArgumentError(
            f"--input_list is {flags.input_list!r}, and the graphs are {cite(graphs)}. Give a "
            f"list for each, in that order, with commas between them; {_SKIP} skips a graph."
        )
    native = parse_names_by_graph(
        "native_input_tensor_names", flags.native_input_tensor_names, graphs
    )
    extra = parse_names_by_graph("set_output_tensors", flags.set_output_tensors, graphs)
    folders = name_files(graphs, "Graph") if len(graphs) > 1 else {graphs[0]: ""}
    jobs = []
    for graph, input_list in zip(graphs, lists, strict=True):
        if input_list == _SKIP:
            continue
        next(read_lines(input_list), None)
        own = _select_fields(fields, owners[graph], graphs) | {
            "use_native_input_data": flags.use_native_input_files,
            "native_input_tensor_names": native.get(graph),
            "set_output_tensors": extra.get(graph),
        }
        options = owners[graph]._make_options(None, own)
        if library is not None:
            options = replace(options, engine=options.engine._replace(library=str(library)))
        folder = Path(flags.output_dir, folders[graph])
        jobs.append(_Job(owners[graph], graph, input_list, options, folder))
    return jobs


def _select_fields(
    fields: dict[str, Any], model: Runnable, graphs: Sequence[str]
) -> dict[str, Any]:
    """Leave out what a config file says about the graphs of the other models."""
    others, own = set(graphs) - set(model.graph_names), dict(fields)
    if configs := fields.get("graph_custom_configs"):
        own["graph_custom_configs"] = [config for config in configs if config.name not in others]
    if context := fields.get("context_execute_custom_config"):
        enabled = [name for name in context.enable_graphs if name not in others]
        update = {"enable_graphs": enabled or context.enable_graphs}
        own["context_execute_custom_config"] = context.model_copy(update=update)
    return own


def _load_job(job: _Job, flags: argparse.Namespace) -> Sequence[TensorSpec]:
    limit = flags.retrieve_context_timeout and flags.retrieve_context_timeout / 1e6
    options = replace(job.options, timeout=limit)
    return job.model._judged.executor.load(job.graph, options, LOCAL).signature.tensors


def _execute(job: _Job, feed: _Feed, log: ProfileLog | None) -> None:
    def report(profile: ProfilingData) -> None:
        kind = OpTraceReport if profile.option else ProfilingReport
        kind(profile).dump(job.folder / "profile.json")

    schedule = job.options.schedule
    job.results = results = ResultTree(job.folder, job.options.native_outputs)
    outcomes = job.model._judged.map(feed, job.options, [LOCAL], job.graph, on_profile=report)
    for index, outcome in enumerate(track(outcomes, job.graph, schedule.count)):
        if outcome.data is not None:
            for outputs in feed.split_by_line(index, dict(outcome)):
                if schedule.keeps(results.count):
                    results.write(outputs)
        job.inferences, job.record = index + 1, outcome.run
        if log is not None and (profile := outcome.profiling_data):
            if index == 0:
                log.add("APP_CONTEXT_CREATE", profile.load_seconds, profile.load_events)
            log.add("BACKEND_EXECUTE", outcome.run.latency.first, profile.graphs[0].first_events)
    if (run := job.record) is not None:
        place = format_place(run.backend, run.chipset, run.emulated, run.device)
        print(
            f"{job.graph}: {format_count(job.inferences, 'inference')} on {place}; "
            f"{format_count(results.count, 'result')} in {job.folder}"
        )


def _describe_jobs(jobs: Sequence[_Job], finished: bool) -> dict[str, Any]:
    def describe(job: _Job) -> dict[str, Any]:
        run = job.record.to_dict() if job.record else {}
        return {
            "graph_name": job.graph,
            "input_list": job.input_list,
            "inferences_completed": job.inferences,
            "results_written": job.results.count if job.results else 0,
            **{key: value for key, value in run.items() if key not in ("latency", "inferences")},
            "output_tensors": job.results.tensors if job.results else {},
        }

    return {
        "tool": f"open-qairt {__version__}",
        "finished": finished,
        "inferences_completed": sum(job.inferences for job in jobs),
        "graphs": [describe(job) for job in jobs],
    }
