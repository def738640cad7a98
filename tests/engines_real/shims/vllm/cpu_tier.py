"""vLLM's offloading with tensor copies where it would call CUDA. What is kept, evicted and announced is its own."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class CopyingWorker(OffloadingWorker):
    """For a model with one cache group. A copy has ended by the time that it is submitted."""

    def __init__(self, caches, blocks):
        self._pairs = [(one.tensor, one.tensor.new_zeros((blocks, *one.tensor.shape[1:]))) for one in caches.tensors]
        self._ended = []

    def submit_store(self, job_id, src_spec, dst_spec):
        for device, tier in self._pairs:
            tier[dst_spec.block_ids] = device[src_spec.block_ids]
        self._ended.append(job_id)
        return True

    def submit_load(self, job_id, src_spec, dst_spec):
        for device, tier in self._pairs:
            device[dst_spec.block_ids] = tier[src_spec.block_ids]
        self._ended.append(job_id)
        return True

    def get_finished(self):
        results = [TransferResult(job_id, True) for job_id in self._ended]
        self._ended.clear()
        return results

    def wait(self, job_ids):
        """None is ever under way."""


class CopyingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        if self._worker is None:
            self._worker = CopyingWorker(kv_caches, self.num_chunks)
        return self._worker
