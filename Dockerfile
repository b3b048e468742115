ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv
COPY . /source
# The operator never touches a weight. The jobs that it launches use the trainer's torch.
RUN /opt/uv/bin/uv venv /opt/weightsync --python python3 \
    && /opt/uv/bin/uv pip install --python /opt/weightsync --native-tls --no-cache --compile-bytecode \
        --excludes /source/hack/not-in-operator.txt /source

FROM ${BASE}
COPY --from=build /opt/weightsync /opt/weightsync
ENV PATH=/opt/weightsync/bin:$PATH
USER 65532:65532
ENTRYPOINT ["weightsync"]
CMD ["operator"]
