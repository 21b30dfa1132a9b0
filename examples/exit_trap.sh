#!/bin/sh
# Creates a stack, trains on it, and tears it down however the script ends.
#
#   examples/exit_trap.sh v4-32
#   examples/exit_trap.sh v4-32 -- python my_train.py --lr 3e-4
#
# The trap runs `tpus down` and not `pulumi destroy`. It lets a running job save first, and it copes with an
# interrupted `pulumi up`: the lock that is left, and a machine that never reached Pulumi's state.
set -eu

stack=${1:?Usage: exit_trap.sh STACK [OPTIONS OF TRAIN] [-- COMMAND]}
shift

tear_down() {
    status=$?
    trap '' INT TERM HUP # a second Ctrl-C must not leave machines running
    tpus down -s "$stack" || status=1
    exit "$status"
}

# The trap would cancel someone else's run, and delete its machines.
leave_if_busy() {
    report=$(tpus status -s "$stack" --json)
    case $report in *'"finished": false'*)
        trap - EXIT
        echo "$stack is busy with another run, so it is left as it is. See: tpus status -s $stack" >&2
        exit 1
        ;;
    esac
}

leave_if_busy
trap tear_down EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
trap 'exec >>"${TMPDIR:-/tmp}/tpus-down-$$.log" 2>&1; exit 129' HUP # the terminal is gone

pulumi up --yes -s "$stack"
leave_if_busy # `up` can take minutes
tpus train -s "$stack" "$@"
