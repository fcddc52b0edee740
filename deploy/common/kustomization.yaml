# The settings and the network policy of both bases.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [network-policy.yaml]
configMapGenerator:
  - name: kvferry
    literals:
      - KVFERRY_SOCKET=/run/kvferry/kvferry.sock
      # Narrow this to the networks of your pods and nodes.
      - KVFERRY_PEER_ALLOW=10.0.0.0/8,fd00::/8
      - KVFERRY_DRAIN_TIMEOUT=30s
      - KVFERRY_LOG_FORMAT=json
      # Only with KVFERRY_TRANSPORT=nixl does UCX listen, on ports that a firewall must then know.
      - UCX_TCP_PORT_RANGE=7410-7999
