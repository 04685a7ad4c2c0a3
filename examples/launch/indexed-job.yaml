# Measures every pair of four pods, each on a node of its own. Name an image that has weft
# on its PATH, and then:
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic weft-mesh --from-file=secret=/dev/stdin
#   kubectl apply -f indexed-job.yaml
#   kubectl logs --tail=-1 -l app=weft-mesh,batch.kubernetes.io/job-completion-index=0
#
# The Service gives each pod a name: weft-mesh-INDEX.weft-mesh. The ranks also dial each
# other on ports that the kernel chooses, so a NetworkPolicy must allow all TCP among them.
apiVersion: v1
kind: Service
metadata:
  name: weft-mesh
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: weft-mesh
---
apiVersion: batch/v1
kind: Job
metadata:
  name: weft-mesh
spec:
  completionMode: Indexed # sets JOB_COMPLETION_INDEX, which is the rank
  completions: 4
  parallelism: 4
  # A rank cannot join twice, so none is retried. The others go on, and name it.
  backoffLimitPerIndex: 0
  template:
    metadata:
      labels:
        app: weft-mesh
    spec:
      subdomain: weft-mesh
      restartPolicy: Never
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: weft-mesh
      containers:
        - name: weft
          image: registry.example/weft:latest
          command: [weft, mesh, --json]
          env:
            - name: WEFT_RENDEZVOUS
              value: weft-mesh-0.weft-mesh:7400
            - name: WEFT_SIZE
              value: "4" # as completions and parallelism
            - name: WEFT_JOIN_TIMEOUT
              value: 10m # for scheduling, and pulling the image
            - name: WEFT_SECRET
              valueFrom:
                secretKeyRef:
                  name: weft-mesh
                  key: secret
