FROM scratch AS pause
COPY busybox /bin/busybox
ENTRYPOINT ["/bin/busybox", "sleep", "86400"]

FROM scratch AS app
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
COPY serve /bin/serve
COPY haproxy/ /
COPY keep-alive.cfg /etc/
COPY slow /www/cgi-bin/slow
RUN echo done > /www/index.html
ENTRYPOINT ["/bin/serve"]
