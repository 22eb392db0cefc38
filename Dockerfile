FROM python:3.14-slim
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /app

COPY pyproject.toml constraints.txt README.md ./
COPY service service
RUN pip install --only-binary :all: -c constraints.txt '.[loadtest]' && rm -r service
COPY loadtest loadtest

RUN useradd --uid 10001 --create-home adbandit
USER 10001
ENV ADBANDIT_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s \
  CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz', timeout=3)"]
ENTRYPOINT ["adbandit"]
CMD ["serve"]
