"""Running a training job. The quick checks come before torch is imported."""

from epaup.errors import require_extra
from epaup.system.progress import Progress, silent
from epaup_tx.method.training.data import read_examples
from epaup_tx.method.training.job import Job, Trained


def run_job(job: Job, progress: Progress = silent) -> Trained:
    """Train, and save the adapter in `job.out`."""
    job.check_out()
    examples = read_examples(job.data, job.columns)
    require_extra("peft", "training")
    from epaup_tx.method.training.train import train

    return train(job, examples, progress)
