# Its name resolves to every sidecar that has a cache.
apiVersion: v1
kind: Service
metadata:
  name: kvferry-peers
spec:
  clusterIP: None
  selector: {kvferry/cache: "true"}
  # A pod whose engine is still loading can inherit a cache, and one that drains still serves its own.
  publishNotReadyAddresses: true
  ports:
    - {name: peers, port: 7400}
