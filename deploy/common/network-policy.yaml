apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvferry
spec:
  podSelector:
    matchLabels: {kvferry/peer: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvferry/peer: "true"}
      ports:
        - port: 7400
        - {port: 7410, endPort: 7999}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 9400
        - port: 8000
    # A native sidecar shares its pod with the engine, whose port only routers may reach.
    - from:
        - podSelector:
            matchLabels: {kvferry/router: "true"}
      ports:
        - port: 8000
