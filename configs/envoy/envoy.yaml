# Envoy on port 10000, which asks the router on port 9002 where each request goes. See docs/guides/gateway.md.
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
      per_connection_buffer_limit_bytes: 67108864  # in buffered mode, the largest body; as the router's limits.body
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gateway
                stream_idle_timeout: 1800s  # a reply that does not stream is silent until it is whole
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: picked, timeout: 0s}}]
                http_filters:
                  # Only the gateway may set these. A filter that authenticates clients goes after this one.
                  - name: distrust
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove: x-gateway-destination-endpoint
                          - remove: x-tenant
                          - remove: x-llm-d-inference-fairness-id
                          - remove: x-gateway-inference-fairness-id
                          - remove: x-llm-d-inference-objective
                          - remove: x-gateway-inference-objective
                  - name: picker
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: {envoy_grpc: {cluster_name: picker}}
                      message_timeout: 150s  # more than the router's timeouts.queue
                      metadata_options:
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                        receiving_namespaces: {untyped: [envoy.lb]}
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED  # NONE keeps the tokens away from the router
                        response_trailer_mode: SEND  # also with NONE: it keeps the stream open until the reply ends
                  - name: router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
  clusters:
    - name: picked
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
      circuit_breakers: &many
        thresholds: [{max_connections: 16384, max_pending_requests: 16384, max_requests: 16384}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 3s}  # engines close an idle connection after 5 s
          explicit_http_config: {http_protocol_options: {}}
    - name: picker
      circuit_breakers: *many
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: picker
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}}]}]
