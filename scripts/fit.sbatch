#!/bin/bash
# Trains and tests the voc2007 config:  sbatch scripts/fit.sbatch DATA_ROOT RUN_DIRECTORY
# Submit it from the checkout. A requeued job resumes from the cache.
#SBATCH --job-name=clod
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=48G
#SBATCH --time=12:00:00
#SBATCH --requeue

srun .venv/bin/clod fit --config voc2007 --data.root "$1" --out "$2" --test true \
    --cache.dir "$2/cache" --cache.max_gb 60 \
    --trainer.devices "$SLURM_NTASKS_PER_NODE" --trainer.num_nodes "$SLURM_NNODES"
