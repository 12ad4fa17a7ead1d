#!/usr/bin/env bash
# Trains on several hosts, and goes back into the queue until the run is finished:
#   sbatch scripts/slurm.sbatch CONFIG [key=value ...]
# The run folder and the model must be on a file system that all hosts share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# The limit is a little under --time, so that the run saves before Slurm ends it.
srun grpojax train "$@" run.time_limit_minutes=230
status=$?

# 75 is the time limit; 138 and 143 are clean stops on SIGUSR1 and SIGTERM.
case $status in
  75 | 138 | 143) scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit $status
