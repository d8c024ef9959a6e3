#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

launcher=(mpiexec -n "$SLURM_NTASKS")
if [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then
    launcher=(srun --kill-on-bad-exit=1)  # Add the --mpi=... that your MPI needs, such as pmix.
fi

# In the background, because bash runs a trap only between commands.
chainer-ext run --grace 110 --restarts 2 --hang-timeout 1800 -- "${launcher[@]}" python train.py &
job=$!

# USR1: the time limit is near. TERM: scancel, or a preemption, which Slurm requeues by itself.
requeue=yes
trap 'kill -USR1 $job 2>/dev/null' USR1
trap 'requeue=no; kill -TERM $job 2>/dev/null' TERM

while kill -0 $job 2>/dev/null; do wait $job; done  # A signal ends a wait early.
wait $job
status=$?

if [ $status = 75 ] && [ $requeue = yes ]; then
    # In an array, one task's SLURM_JOB_ID stands for all the tasks.
    if [ -n "$SLURM_ARRAY_TASK_ID" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
