//! Collectives between the processes of a training job.
