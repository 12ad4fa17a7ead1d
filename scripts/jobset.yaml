# Trains on two hosts of eight GPUs, and starts again after a lost pod until the run is finished.
# docs/clusters.md has the steps. Set the image, the bucket and the number of hosts below.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: grpojax
---
# With these rights JAX finds a pod's Job, and so its other pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: grpojax
rules:
  - {apiGroups: [""], resources: [pods, services], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: grpojax
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: grpojax}
subjects:
  - {kind: ServiceAccount, name: grpojax}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy:
    maxRestarts: 20
    rules:
      - {name: refused, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: hosts
      template:
        spec:
          # The number of hosts, twice.
          parallelism: 2
          completions: 2
          completionMode: Indexed
          backoffLimit: 0
          # 2 means that the input was refused, which no restart mends.
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {operator: In, values: [2]}
          template:
            spec:
              serviceAccountName: grpojax
              restartPolicy: Never
              # On SIGTERM the run saves its last step.
              terminationGracePeriodSeconds: 600
              containers:
                - name: trainer
                  image: YOUR_REGISTRY/grpojax
                  args:
                    - train
                    - qwen3_moe_16gpu
                    - run.dir=s3://your-bucket/runs/train
                    - cluster.certificate=/certificate/hosts.pem
                    # A node may first have to pull the image.
                    - cluster.connect_seconds=1200
                  # AWS_ACCESS_KEY_ID, HF_TOKEN and the like.
                  envFrom:
                    - secretRef: {name: grpojax-keys, optional: true}
                  resources:
                    limits: {nvidia.com/gpu: "8"}
                  volumeMounts:
                    - {name: shared-memory, mountPath: /dev/shm}
                    - {name: certificate, mountPath: /certificate, readOnly: true}
              volumes:
                # Weights reach the engines through it.
                - name: shared-memory
                  emptyDir: {medium: Memory}
                - name: certificate
                  secret: {secretName: grpojax-hosts}
