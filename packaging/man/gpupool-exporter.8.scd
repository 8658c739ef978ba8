gpupool-exporter(8)

# NAME

gpupool-exporter - serve the metrics of gpupoold to Prometheus

# SYNOPSIS

*gpupool-exporter* *--listen* _ADDRESS_:_PORT_ [_OPTION_]...

# DESCRIPTION

*gpupool-exporter* answers each HTTP request for _/metrics_ with what
*gpupoolctl stats --prometheus* prints. It runs the *gpupoolctl* in its own
folder, and stays in the foreground. _/healthz_ answers without asking the
daemon.

It adds the metric *gpupool_up*. While the daemon is down or does not answer in
time, that is 0 and the only metric, and the reason goes to standard error.

It reports what its user may see. To report every tenant without being an
administrator, run it as the *observer* of *gpupool.conf*(5).

It has neither TLS nor passwords, so whoever reaches the port can read the names
of all tenants, bundles, channels and jobs. A connection that is idle for 30
seconds is closed.

# OPTIONS

*--listen* _ADDRESS_:_PORT_
	An IP address and a port, such as 127.0.0.1:9835 or [::1]:9835. Port 0 takes
	a free one, which is logged.

*--socket* _PATH_
	The daemon's socket. By default as for *gpupoolctl*(1).

*--timeout* _TIME_
	How long to wait for the daemon, below 30s. By default 5s.

*--help*, *--version*
	Print the options or the release, and exit.

# EXIT STATUS

0 after *SIGTERM* or *SIGINT*, 2 for wrong usage, and 1 for any other failure.

# SEE ALSO

*gpupoolctl*(1), *gpupoold*(8), *gpupool.conf*(5)
