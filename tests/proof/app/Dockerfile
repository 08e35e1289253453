FROM scratch AS pause
COPY busybox /bin/busybox
ENTRYPOINT ["/bin/busybox", "sleep", "86400"]

FROM scratch AS app
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
COPY serve /bin/serve
COPY haproxy/ /
COPY server.cfg /etc/
RUN echo done > /answer
ENTRYPOINT ["/bin/serve"]
