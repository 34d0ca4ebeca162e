#!/bin/sh
# Prints credit scores as JSON Lines with kcat. Usage: subscribe_kcat.sh HOST:PORT TOPIC
exec kcat -C -q -u -b "$1" -t "$2" -o beginning -X isolation.level=read_committed
