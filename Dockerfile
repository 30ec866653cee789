FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap git openssh-client \
    && rm -r /var/lib/apt/lists

WORKDIR /src
COPY requirements.txt ./
RUN pip install --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY skills_seed skills_seed
COPY sotto_site sotto_site
COPY sotto_app sotto_app
RUN pip install --no-deps . \
    && useradd --uid 10001 --home-dir /data --create-home sotto

USER 10001
WORKDIR /data
ENV SOTTO_DATA_DIR=/data SOTTO_HOST=0.0.0.0
VOLUME /data
EXPOSE 8088
CMD ["sotto", "serve"]
