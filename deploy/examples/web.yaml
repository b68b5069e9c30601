# A workload that requests far more than it uses, and is throttled in bursts all the same.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "while sleep 9; do timeout 1 sh -c 'while :; do :; done'; done"]
          resources:
            requests: {cpu: 400m, memory: 512Mi}
            limits: {cpu: 500m, memory: 512Mi}
