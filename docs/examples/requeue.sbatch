#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# In the background, because bash runs a trap only between commands.
chainer-ext run --grace 110 --restarts 2 -- mpiexec -n "$SLURM_NTASKS" python train.py &
job=$!

# USR1: the time limit is near. TERM: scancel, or a preemption, which Slurm requeues by itself.
requeue=yes
trap 'kill -USR1 $job 2>/dev/null' USR1
trap 'requeue=no; kill -TERM $job 2>/dev/null' TERM

while kill -0 $job 2>/dev/null; do wait $job; done  # A signal ends a wait early.
wait $job
status=$?

if [ $status = 75 ] && [ $requeue = yes ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
