# From the root of the checkout: docker build -f configs/kubernetes/Dockerfile -t adp-router:0.2.0 .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE scripts/constraints.txt ./
COPY router router
COPY policies policies
# xds-protos overwrites files of opentelemetry-proto, so that one is installed again.
RUN python -m venv /opt/adp-router \
    && /opt/adp-router/bin/pip install --no-cache-dir --constraint constraints.txt '.[extproc,kubernetes,otel]' \
    && /opt/adp-router/bin/pip install --no-cache-dir --constraint constraints.txt \
        --force-reinstall --no-deps opentelemetry-proto

FROM python:3.11-slim
COPY --from=build /opt/adp-router /opt/adp-router
# Kernels are compiled for the CPU that runs them, so at the first start and not here. Only /tmp has to be writable.
ENV PATH=/opt/adp-router/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba HF_HOME=/tmp/huggingface
USER 65532:65532
EXPOSE 8080 8081 9002
ENTRYPOINT ["adp-router"]
CMD ["serve", "-c", "/etc/adp-router/router.yaml"]
