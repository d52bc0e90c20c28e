"""Publish asv's graphs into a directory, vendor their scripts, and check in Chromium that each graph renders."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Route, sync_playwright

# asv's page loads these from CDNs. Copies from npm let the site work offline.
PACKAGES = "jquery@3.3.1 flot@0.8.3 flot-orderbars@1.0.0 stupid-table-plugin@1.1.3 blueimp-md5@2.19.0 bootstrap@3.1.1"
ASSET_DIRECTORIES = (
    "jquery/dist flot flot-orderbars/js stupid-table-plugin blueimp-md5/js bootstrap/dist/js bootstrap/dist/css"
)
CDN_URL_PATTERN = re.compile(r'"https://[^"]*/([\w.]+?)(?:-[\d.]+)?(?:\.min)?(\.js|\.css)" integrity="[^"]*"')
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome", "chrome"])), None)


def publish_graphs(site_directory: Path) -> None:
    """Run `asv publish`. It includes only the results of commits in HEAD's first-parent history."""
    history = subprocess.check_output(["git", "rev-list", "--first-parent", "HEAD"], text=True).split()
    recorded_commits = {json.loads(path.read_text())["commit_hash"] for path in Path("asv_results").glob("*/*-*.json")}
    missing_commits = recorded_commits - set(history)
    if missing_commits == recorded_commits:
        print(
            "No graphs: this clone has none of the commits in asv_results. Try git fetch --unshallow.", file=sys.stderr
        )
        sys.exit()
    if missing_commits:
        print(f"The graphs omit commits that are not in this history: {' '.join(missing_commits)}", file=sys.stderr)
    command = [sys.executable, "-m", "asv", "publish", "--no-pull", f"--html-dir={site_directory}", "HEAD"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def vendor_assets(site_directory: Path) -> None:
    """Copy the scripts and stylesheets from npm into the site, and make index.html load the copies."""
    with tempfile.TemporaryDirectory() as temp_directory:
        command = ["npm", "install", "--ignore-scripts", "--prefix", temp_directory, *PACKAGES.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        files = {
            path.name: path
            for name in ASSET_DIRECTORIES.split()
            for path in Path(temp_directory, "node_modules", name).iterdir()
        }
        page = (site_directory / "index.html").read_text()
        for stem, suffix in CDN_URL_PATTERN.findall(page):
            shutil.copy(files[stem + suffix], site_directory)
    (site_directory / "index.html").write_text(CDN_URL_PATTERN.sub(r'"\1\2"', page))


def check_graphs_render(site_directory: Path) -> None:
    """Open each benchmark's graph, and wait until it shows a data point."""

    def serve_file(route: Route) -> None:
        """Respond with a file of the site. Requests to other hosts fail, since the page is offline."""
        path = site_directory / unquote(urlsplit(route.request.url).path).lstrip("/")
        if path.is_file():
            route.fulfill(path=path)
        else:
            route.fulfill(status=404)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        page.route("http://localhost/**", serve_file)
        for name in json.loads((site_directory / "index.json").read_text())["benchmarks"]:
            page.goto("about:blank")
            page.goto(f"http://localhost/index.html#{name}")
            page.wait_for_function(
                "$('#main-graph').data('plot')?.getData().some(line => line.data.some(point => point[1]))"
            )


if __name__ == "__main__":
    site_directory = Path(sys.argv[1])
    publish_graphs(site_directory)
    if not shutil.which("npm"):
        print("No npm on PATH, so the graphs will fetch their scripts when they are opened.", file=sys.stderr)
    else:
        vendor_assets(site_directory)
        if BROWSER:
            check_graphs_render(site_directory)
        else:
            print("No Chromium on PATH, so the graphs were not opened.", file=sys.stderr)
