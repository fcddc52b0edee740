apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router, kvferry/router: "true"}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: router
          image: kvferry-vllm:0.1.0
          command: [vllm-router, --vllm-pd-disaggregation, --host, 0.0.0.0, --port, "8000"]
          # A ticket names its pod, so each service may have any number of engines behind it.
          args: [--prefill, "http://prefill-engine:8000", --decode, "http://decode-engine:8000"]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
