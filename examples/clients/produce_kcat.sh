#!/bin/sh
# Submits one application with kcat. Usage: produce_kcat.sh HOST:PORT TOPIC APPLICANT_ID
set -eu
now=$(date +%s)

# Each line is the key, a bar, and the message. The partitioner must be Java's murmur2.
kcat -P -b "$1" -t "$2" -K '|' -X partitioner=murmur2_random <<END
$3|{"event_id":"e$now-$$","applicant_id":"$3","application_id":"a$now-$$","time":${now}000,"attributes":{"amount":900}}
END
