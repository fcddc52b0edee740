# A native sidecar shares its pod's address, so this policy covers the engine's ports too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvferry
spec:
  podSelector:
    matchLabels: {kvferry/peer: "true"}
  policyTypes: [Ingress]
  ingress:
    # Peers reach every port. Besides the sidecars, that is for SGLang's bootstrap, for
    # llm-d's call from decode to prefill, and for NCCL, Gloo and Ray, which choose ports at random.
    - from:
        - podSelector:
            matchLabels: {kvferry/peer: "true"}
    - from:
        - podSelector:
            matchLabels: {kvferry/router: "true"}
        # llm-d's endpoint picker, its own proxy, and the proxy of a Gateway in this namespace.
        - podSelector:
            matchExpressions: [{key: llm-d.ai/igw-mode, operator: Exists}]
        - podSelector:
            matchExpressions: [{key: llm-d-router-proxy, operator: Exists}]
        - podSelector:
            matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]
      ports:
        # KV events and vLLM each take one more port for each data-parallel rank.
        - {port: 5557, endPort: 5699}
        - {port: 8000, endPort: 8015}
        # SGLang's bootstrap, and its server.
        - port: 8998
        - port: 30000
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8000
        - port: 9400
        - port: 30000
