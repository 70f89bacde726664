# Runs on your laptop with 'docker compose up', and on a device as the unit compose-app.service.
services:
  app:
    build: ./app
    restart: unless-stopped
    # As the first process, the app would ignore the signal to stop.
    init: true
    ports:
      - 8080:8080
    volumes:
      # The device's data. It falls back with the release.
      - app:/data
    # Decides whether a trial is committed.
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:8080/cgi-bin/starts
      interval: 10s

volumes:
  app:
