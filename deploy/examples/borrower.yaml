# A pod that runs on lent capacity. Its namespace needs the label cgpulse.io/borrow=true.
apiVersion: v1
kind: Pod
metadata: {name: borrower}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: work
      image: busybox:1.37
      command: [sh, -c, "while :; do :; done"]
      resources:
        limits:
          mixer.io/ext-cpu: "200" # Millicores.
          mixer.io/ext-memory: 64Mi
