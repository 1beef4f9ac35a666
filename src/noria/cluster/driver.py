"""Hands a job's rows to workers through Ray Data. Only this process writes the journal."""

import itertools
import math
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from noria.batch.job import BatchReport, Job
from noria.cluster.worker import Loading, Update, Worker
from noria.errors import NoriaError
from noria.modeling.devices import names_the_cpu

_BLOCK_ROWS = 256  # enough to fill a worker's passes
_RETRIES = 3  # of a block whose worker died


class Totals(NamedTuple):
    report: BatchReport
    passes: int
    peak_memory: int  # of any worker


def run_on_ray(
    job: Job, loading: Loading, workers: int | None, report: Callable[[BatchReport], None]
) -> Totals:
    identity, tokens, passes, peak = None, 0, 0, 0
    for update in _updates(job, loading, workers):
        if identity is None:
            report(job.start(identity := update.identity))
        if name := next((n for n in identity if update.identity[n] != identity[n]), None):
            raise NoriaError(f"One worker has another {name} than the rest. Give all the same.")
        tokens, passes = tokens + update.tokens, passes + update.passes
        peak = max(peak, update.peak_memory)
        report(job.commit(list(update.finished), tokens))
    return Totals(job.finish(), passes, peak)


def _updates(job: Job, loading: Loading, workers: int | None) -> Iterator[Update]:
    """Ray runs a dead worker's block again from its start, so a row may come twice."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    dataset = _dataset(job, loading, workers, queue)

    def execute() -> None:
        try:
            for _ in dataset.iter_batches(batch_size=None):
                pass
            failure = None
        except Exception as error:  # of Ray's many kinds
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            failure = NoriaError(
                f"The job failed on Ray ({type(error).__name__}: {''.join(lines[-1:])[:300]}). "
                "Finished rows are kept, and the same command goes on from them."
            )
        if not has_ended.is_set():
            queue.put(failure)

    has_ended = threading.Event()
    threading.Thread(target=execute, name="noria-ray", daemon=True).start()
    try:
        while isinstance(message := queue.get(), Update):
            yield message
    finally:
        has_ended.set()
    if message:
        raise message


def _dataset(job: Job, loading: Loading, workers: int | None, queue: Queue) -> Any:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        raise NoriaError("The Ray cluster has no machine with CPUs. Start a worker node first.")
    cards = 0 if names_the_cpu(loading.options) else int(sum(n.get("GPU", 0) for n in nodes))
    if cards and (workers or 0) > cards:
        raise NoriaError(
            f"The cluster has {cards} GPUs, and each worker takes one. Give fewer --workers, or "
            "--device cpu."
        )
    nodes = [node for node in nodes if node.get("GPU") or not cards]
    workers = workers or cards or len(nodes)

    size = min(_BLOCK_ROWS, math.ceil(job.rows_left / workers))
    rows = job.pending()
    blocks = iter(lambda: list(itertools.islice(rows, max(1, size))), [])
    # With no row left, a worker must still say whether the model is the job's.
    items = [{"rows": pickle.dumps(block)} for block in blocks] or [{"rows": pickle.dumps([])}]
    workers = min(workers, len(items))

    together = math.ceil(workers / len(nodes))
    if cards:
        together = min(workers, int(max(node["GPU"] for node in nodes)))
    cpus = min(node["CPU"] for node in nodes) / together
    loading = loading._replace(options=replace(loading.options, processes=together))
    return ray.data.from_items(items, override_num_blocks=len(items)).map(
        Worker,  # type: ignore[arg-type]
        fn_constructor_args=(loading, job.brief, queue),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        num_cpus=math.floor(cpus) or math.floor(100 * cpus) / 100,
        num_gpus=1 if cards else 0,
        scheduling_strategy="SPREAD",
        max_task_retries=_RETRIES,
    )
