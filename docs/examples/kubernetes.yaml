apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  podFailurePolicy:  # An eviction, or a run that was interrupted and saved, is not a failure.
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
  podReplacementPolicy: Failed  # The next pod starts only when this one has ended.
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: your-image
          workingDir: /data
          command: [chainer-ext, run, --grace, "110", --, mpiexec, -n, "2", python, /app/train.py]
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: your-claim}
