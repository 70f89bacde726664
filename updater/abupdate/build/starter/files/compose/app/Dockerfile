FROM busybox:1.37
RUN install -d -o 1000 -g 1000 /data
COPY . /app
USER 1000:1000
CMD ["/app/start"]
