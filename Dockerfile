# For hosts with NVIDIA's driver 580 or later. pip brings CUDA's libraries.
FROM python:3.12-slim
# vLLM compiles with a C compiler, and the sandbox needs the rest.
RUN apt-get update \
 && apt-get install -y --no-install-recommends bubblewrap build-essential libseccomp2 \
 && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY configs /source/configs
COPY grpojax /source/grpojax
ARG EXTRAS=cuda13,vllm,datasets,agents,vision,s3,gcs,k8s
RUN pip install --no-cache-dir "/source[$EXTRAS]"
RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENTRYPOINT ["grpojax"]
