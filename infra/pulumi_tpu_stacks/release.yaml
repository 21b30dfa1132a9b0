# A Cloud Workflow. Each compute stack's Scheduler job starts it every minute, with:
#   deadline  a Unix time, or 0 for none
#   orders    the URLs of objects that may exist, each holding {"at": a Unix time}
#   method, zones and targets: the requests that release the machines, one for each target after each zone's URL
#   permission, which those requests need, and access_test: the URL that tells whether this workflow holds it
#   queue     where the stack's queue is, as history/queue.py lays it out, and the URL of its cloud watcher's job
#   resources, the machines after each zone's URL, and jobs: the Scheduler jobs to delete once nothing needs them
#   race      for machines that wait in line: the object that names the winner, and the URLs that cancel each entrant
# One failed call never keeps the others from being made. The run then ends as failed, which `tpus status` reports.
main:
  params: [args]
  steps:
    - begin:
        assign:
          - due: ${args.deadline > 0 and args.deadline <= sys.now()}
          # An update may still make a machine in the first minutes after a limit, so the check ends only later.
          - is_long_due: ${args.deadline > 0 and args.deadline + 300 <= sys.now()}
          # With no watcher to close them, open runs keep the check only until the deadline.
          - has_given_up: ${is_long_due and default(map.get(args, ["queue", "watcher"]), "") == ""}
          - failure: null
          - no_prefix: [""]  # the targets of a job that names no zones are whole URLs
    - read_orders:
        for:
          value: order_url
          in: ${args.orders}
          steps:
            - try_order:
                try:
                  steps:
                    - read_order:
                        call: http.get
                        args:
                          url: ${order_url}
                          query:
                            alt: media
                          auth:
                            type: OAuth2
                          timeout: 15
                        result: reply
                    - take_body:
                        assign:
                          - order: ${reply.body}
                    - parse_unless_parsed:
                        switch:
                          - condition: ${get_type(order) != "map"}
                            steps:
                              - parse_order:
                                  assign:
                                    - order: ${json.decode(order)}
                    - compare:
                        assign:
                          - due: ${due or order.at <= sys.now()}
                          - is_long_due: ${is_long_due or order.at + 300 <= sys.now()}
                except:
                  as: read_error
                  steps:
                    - note_read_error:
                        switch:
                          - condition: ${default(map.get(read_error, "code"), 0) != 404}
                            steps:
                              - keep_read_error:
                                  assign:
                                    - failure: ${read_error}
    - release_if_due:
        switch:
          - condition: ${due}
            steps:
              - release_in_each_zone:
                  for:
                    value: zone
                    in: ${default(map.get(args, "zones"), no_prefix)}
                    steps:
                      - release_each:
                          for:
                            value: target
                            in: ${args.targets}
                            steps:
                              - try_release:
                                  try:
                                    call: http.request
                                    args:
                                      method: ${args.method}
                                      url: ${zone + target}
                                      auth:
                                        type: OAuth2
                                      timeout: 30
                                  except:
                                    as: release_error
                                    steps:
                                      - note_release_error:
                                          switch:
                                            - condition: ${default(map.get(release_error, "code"), 0) != 404}
                                              steps:
                                                - keep_release_error:
                                                    assign:
                                                      - failure: ${release_error}
    - settle_any_race:
        switch:
          - condition: ${"race" in args and not(due)}
            steps:
              - try_settling:
                  try:
                    call: cancel_losers
                    args:
                      race: ${args.race}
                  except:
                    as: race_error
                    steps:
                      - keep_race_error:
                          assign:
                            - failure: ${race_error}
    - look_after_queue:
        switch:
          - condition: ${default(map.get(args, ["queue", "watcher"]), "") != ""}
            steps:
              - try_watcher:
                  try:
                    call: start_watcher_if_needed
                    args:
                      queue: ${args.queue}
                    result: has_given_up
                  except:
                    as: queue_error
                    steps:
                      - keep_queue_error:
                          assign:
                            - failure: ${queue_error}
    - report_failure:
        switch:
          - condition: ${failure != null}
            raise: ${failure}
    - end_check_if_released:
        switch:
          - condition: ${is_long_due and "queue" in args}
            steps:
              - end_check:
                  call: end_check_unless_needed
                  args:
                    stack: ${args}
                    ignores_queue: ${has_given_up}
    - test_access_unless_used:  # so that a missing role shows before a limit is reached
        switch:
          - condition: ${not(due) and "permission" in args}
            steps:
              - test_access:
                  call: http.request
                  args:
                    method: POST
                    url: ${args.access_test}
                    body:
                      permissions:
                        - ${args.permission}
                    auth:
                      type: OAuth2
                    timeout: 15
                  result: access
              - report_no_access:
                  switch:
                    - condition: ${not("permissions" in access.body)}
                      raise: ${"its account lacks the permission " + args.permission}
    - finish:
        return: ${due}

# Once a winner is named, deletes all other requests, until the process that waited says that none is left.
cancel_losers:
  params: [race]
  steps:
    - read_winner:
        call: read_record
        args:
          bucket: ${race.bucket}
          key: ${race.winner}
        result: winner
    - unless_open_or_settled:
        switch:
          - condition: ${winner == null}
            return: false
          - condition: ${default(map.get(winner, "settled"), false)}
            return: false
    - cancel_each:
        for:
          value: entrant
          in: ${race.entrants}
          steps:
            - unless_it_won:
                switch:
                  - condition: ${entrant.place != winner.place}
                    steps:
                      - cancel_its_parts:
                          for:
                            value: url
                            in: ${entrant.urls}
                            steps:
                              - try_cancelling:
                                  try:
                                    call: request_unless_missing
                                    args:
                                      method: DELETE
                                      url: ${url}
                                  except:
                                    as: refusal
                                    steps:
                                      - leave_to_next_check:  # Google refuses while it makes the machines
                                          assign:
                                            - refusal: null
    - finish:
        return: true

# Starts the cloud watcher for entries that are due and that no command attends to.
# Returns true once it has been unable to start for a day.
start_watcher_if_needed:
  params: [queue]
  steps:
    - list_due:
        call: http.get
        args:
          url: ${"https://storage.googleapis.com/storage/v1/b/" + queue.bucket + "/o"}
          query:
            prefix: ${queue.entries}
            endOffset: ${queue.entries + string(int((sys.now() + queue.head_start) * 1000))}
            maxResults: 2
            fields: items(name)
          auth:
            type: OAuth2
          timeout: 15
        result: listed
    - unless_none_is_due:
        switch:
          - condition: ${not("items" in listed.body)}
            return: false
    - read_entry:
        call: read_record
        args:
          bucket: ${queue.bucket}
          key: ${listed.body.items[0].name}
        result: entry
    - unless_it_is_gone:
        switch:
          - condition: ${entry == null}
            return: false
    - read_beat:
        call: read_record
        args:
          bucket: ${queue.bucket}
          key: ${queue.beats + entry.name}
        result: beat
    - begin:
        assign:
          - problem: ""
          - last_beat: 0
    - take_beat:
        switch:
          - condition: ${beat != null}
            steps:
              - take_its_time:
                  assign:
                    - last_beat: ${beat.at}
    - unless_attended:
        switch:
          - condition: ${len(listed.body.items) == 1 and last_beat + queue.expiry > sys.now()}
            return: false
    - try_start:
        try:
          call: start_watcher
          args:
            queue: ${queue}
            since: ${entry.at}
          result: problem
        except:
          as: refusal
          steps:
            - take_refusal:
                assign:
                  - problem: ${default(map.get(refusal, ["body", "error", "message"]), "Cloud Run gave no answer.")}
                  - status: ${default(map.get(refusal, "code"), 500)}
            - unless_it_may_pass:
                switch:
                  - condition: ${status >= 500 or status == 409 or status == 429}
                    raise: ${refusal}
    - unless_all_is_well:
        switch:
          - condition: ${problem == ""}
            return: false
    - report:
        call: report_problem
        args:
          queue: ${queue}
          entry: ${entry}
          problem: ${problem}
        result: first_reported
    - finish:
        return: ${first_reported + 86400 < sys.now()}

# Starts it unless it runs. If its last three starts after `since` each failed within half an hour, the next waits for
# five minutes, and the result says why. Otherwise the result is empty.
start_watcher:
  params: [queue, since]
  steps:
    - list_starts:
        call: http.get
        args:
          url: ${queue.watcher + "/executions"}
          query:
            pageSize: 3
            fields: executions(name,createTime,completionTime,succeededCount,conditions)
          auth:
            type: OAuth2
          timeout: 15
        result: listed
    - begin:
        assign:
          - empty: []
          - starts: ${default(map.get(listed.body, "executions"), empty)}
          - failures: 0
          - problem: ""
    - count_failures:
        for:
          value: start
          in: ${starts}
          steps:
            - unless_it_runs:
                switch:
                  - condition: ${not("completionTime" in start)}
                    return: ""
            - date_it:  # to the second, since Cloud Run may give more digits than time.parse takes
                assign:
                  - began: ${time.parse(text.substring(start.createTime, 0, 19) + "Z")}
                  - was_short: ${time.parse(text.substring(start.completionTime, 0, 19) + "Z") < began + 1800}
            - count_if_failed:
                switch:
                  - condition: ${began >= int(since) and was_short and not("succeededCount" in start)}
                    steps:
                      - count:
                          assign:
                            - failures: ${failures + 1}
    - explain_failures:
        switch:
          - condition: ${failures == 3}
            steps:
              - read_last_words:
                  call: read_record
                  args:
                    bucket: ${queue.bucket}
                    key: ${queue.reports + text.split(starts[0].name, "/")[7]}
                  result: last_words
              - take_fallback:
                  assign:
                    - problem: It ended at once, and left no reason.
              - take_cloud_runs_words:
                  for:
                    value: each
                    in: ${default(map.get(starts[0], "conditions"), empty)}
                    steps:
                      - take_if_failed:
                          switch:
                            - condition: ${default(map.get(each, "state"), "") == "CONDITION_FAILED"}
                              steps:
                                - take_message:
                                    assign:
                                      - problem: ${default(map.get(each, "message"), problem)}
              - prefer_its_own_words:
                  switch:
                    - condition: ${last_words != null}
                      steps:
                        - take_last_words:
                            assign:
                              - problem: ${last_words.problem}
              - pause:
                  switch:
                    - condition: ${time.parse(text.substring(starts[0].completionTime, 0, 19) + "Z") + 300 > sys.now()}
                      return: ${problem}
    - run:
        call: http.request
        args:
          method: POST
          url: ${queue.watcher + ":run"}
          auth:
            type: OAuth2
          timeout: 30
    - finish:
        return: ${problem}

# Stores the problem for `tpus status`, and sends it to the run's notification URLs, once. Returns when that was.
report_problem:
  params: [queue, entry, problem]
  steps:
    - read_earlier:
        call: read_record
        args:
          bucket: ${queue.bucket}
          key: ${queue.reports + entry.name}
        result: earlier
    - unless_reported:
        switch:
          - condition: ${earlier != null}
            return: ${earlier.at}
    - store:
        call: http.request
        args:
          method: POST
          url: ${"https://storage.googleapis.com/upload/storage/v1/b/" + queue.bucket + "/o"}
          query:
            uploadType: media
            name: ${queue.reports + entry.name}
          body:
            at: ${sys.now()}
            problem: ${problem}
          auth:
            type: OAuth2
          timeout: 15
    - unless_nobody_listens:
        switch:
          - condition: ${entry.notify == ""}
            return: ${sys.now()}
    - read_urls:
        call: http.get
        args:
          url: ${"https://secretmanager.googleapis.com/v1/" + entry.notify + ":access"}
          auth:
            type: OAuth2
          timeout: 15
        result: secret
    - word_it:
        assign:
          - urls: ${json.decode(base64.decode(secret.body.payload.data))}
          - title: '${"tpu-stacks: nobody watches " + entry.runs[0]}'
          - cause: '${"The cloud watcher cannot start: " + problem}'
          - message: '${cause + " The limits still hold. Meanwhile, run: tpus watch " + entry.runs[0]}'
    - send_each:
        for:
          value: url
          in: ${urls.plain}
          steps:
            - try_sending:
                try:
                  call: http.request
                  args:
                    method: POST
                    url: ${url}
                    body:
                      title: ${title}
                      message: ${message}
                      text: ${message}  # for Slack
                      content: ${message}  # for Discord
                    timeout: 15
                except:
                  as: unsent
                  steps:
                    - forget_the_error:  # it would show the URL to all who can see this workflow's runs
                        assign:
                          - unsent: null
    - finish:
        return: ${sys.now()}

# Deletes the stack's Scheduler jobs, this check's own last, once no run is open and every machine is gone or stopped.
end_check_unless_needed:
  params: [stack, ignores_queue]
  steps:
    - list_entries:
        call: http.get
        args:
          url: ${"https://storage.googleapis.com/storage/v1/b/" + stack.queue.bucket + "/o"}
          query:
            prefix: ${stack.queue.entries}
            maxResults: 1
            fields: items(name)
          auth:
            type: OAuth2
          timeout: 15
        result: listed
    - unless_a_run_is_open:
        switch:
          - condition: ${"items" in listed.body and not(ignores_queue)}
            return: false
    - look_in_each_zone:
        for:
          value: zone
          in: ${stack.zones}
          steps:
            - look_at_each:
                for:
                  value: resource
                  in: ${stack.resources}
                  steps:
                    - look:
                        call: request_unless_missing
                        args:
                          method: GET
                          url: ${zone + resource}
                        result: machine
                    - unless_it_may_bill:
                        switch:
                          - condition: ${machine != null}
                            steps:
                              - unless_it_runs:
                                  switch:
                                    - condition: ${get_type(map.get(machine, "status")) != "string"}
                                      return: false
                                    - condition: ${machine.status != "TERMINATED"}
                                      return: false
    - delete_each:
        for:
          value: job
          in: ${stack.jobs}
          steps:
            - delete:
                call: request_unless_missing
                args:
                  method: DELETE
                  url: ${job}
    - finish:
        return: true

# The JSON object under a key of a bucket, or null.
read_record:
  params: [bucket, key]
  steps:
    - read:
        call: request_unless_missing
        args:
          method: GET
          url: ${"https://storage.googleapis.com/download/storage/v1/b/" + bucket + "/o/" + text.url_encode(key) + "?alt=media"}
        result: record
    - parse_unless_parsed:
        switch:
          - condition: ${record == null}
            return: ${null}
          - condition: ${get_type(record) != "map"}
            return: ${json.decode(record)}
    - finish:
        return: ${record}

# The body of Google's answer, or null for a 404.
request_unless_missing:
  params: [method, url]
  steps:
    - try_request:
        try:
          call: http.request
          args:
            method: ${method}
            url: ${url}
            auth:
              type: OAuth2
            timeout: 15
          result: reply
        except:
          as: error
          steps:
            - unless_missing:
                switch:
                  - condition: ${default(map.get(error, "code"), 0) == 404}
                    return: ${null}
            - pass_on:
                raise: ${error}
    - finish:
        return: ${reply.body}
