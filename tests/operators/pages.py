"""What a simulated sidecar's pages say."""

import html
import re
import urllib.request

from rankwatch.daemon.serve.overview import watched_jobs
from rankwatch.daemon.serve.search import Selection, choose
from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.present.html import overview_page
from rankwatch.present.html.overview import job_cards


def cards(host):
    return job_cards(list(watched_jobs(host.sidecar, host.clock, ADMINISTRATOR)))


def overview(host):
    jobs = watched_jobs(host.sidecar, host.clock, ADMINISTRATOR)
    return overview_page(choose(Selection(), "node-0", False, jobs, host.incidents, []), host.clock.wall)


def fetch(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=30) as reply:
        return reply.read().decode(), reply.headers


def words_of(page):
    return " ".join(
        html.unescape(re.sub("<style.*?</style>|<script.*?</script>|<[^>]*>", " ", page, flags=re.S)).split()
    )
