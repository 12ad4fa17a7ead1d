#!/usr/bin/env bash
# Trains on several hosts, and goes back into the queue until the run is finished:
#   sbatch scripts/slurm.sbatch CONFIG [key=value ...]
# All hosts must see the folder from which it is submitted.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# The coordinator admits only hosts that have this key. That takes JAX 0.11.2 or later.
key=$(mktemp "$PWD/.grpojax-hosts-XXXXXX.pem") || exit
trap 'rm -f "$key"' EXIT
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=grpojax \
  -addext subjectAltName=URI:spiffe://grpojax/host -keyout "$key" -out "$key" || exit

# The limit is a little under --time, so that the run saves before Slurm ends it.
srun grpojax train "$@" run.time_limit_minutes=230 cluster.certificate="$key"
status=$?

# 75 is the time limit; 138 and 143 are clean stops on SIGUSR1 and SIGTERM.
case $status in
  75 | 138 | 143) scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit $status
