// Tooltips, highlighting and visibility toggles for the radar chart.
const MAX_TOOLTIP_CLUSTERS = 15;

const radar = document.getElementById("radar");
const tooltip = document.getElementById("tooltip");
const toggleAllButton = document.getElementById("toggle-all");
const queryAll = (selector) => [...radar.querySelectorAll(selector)];
const columnNames = queryAll(".spoke-label b").map((label) => label.textContent);
const clusters = queryAll("button[data-cluster]").map((button) => {
  const groups = queryAll(`g[data-cluster="${button.dataset.cluster}"]`); // the polygon, then the vertices
  return { button, groups, vertices: [...groups[1].children], visible: true };
});
let lastInputType = "keyboard"; // or a PointerEvent.pointerType

// Returns the cluster whose legend button, polygon or vertex contains `target`, or undefined.
function findCluster(target) {
  const element = target.closest("[data-cluster]");
  return clusters.find(({ button, groups }) => button === element || groups.includes(element));
}

const cloneLabelNodes = (cluster) => [...cluster.button.cloneNode(true).childNodes];
const areAllVisible = () => clusters.every((cluster) => cluster.visible);

function createTooltipRow(labelNodes, vertex, highlighted) {
  const row = createElement("div", createElement("span", ...labelNodes), createElement("span", vertex.dataset.value));
  row.classList.toggle("highlighted", highlighted);
  return row;
}

// With a negative `spokeIndex`, lists the values of `cluster` in every column. Otherwise lists the values of all
// visible clusters on that spoke, because one vertex may cover others.
function createTooltipContent(cluster, spokeIndex) {
  if (spokeIndex < 0) {
    const rows = columnNames.map((name, index) => createTooltipRow([name], cluster.vertices[index], false));
    return [createElement("b", ...cloneLabelNodes(cluster)), ...rows];
  }
  const visibleClusters = clusters.filter((other) => other.visible);
  const listedClusters = visibleClusters.length <= MAX_TOOLTIP_CLUSTERS ? visibleClusters : [cluster];
  const rows = listedClusters.map((other) =>
    createTooltipRow(cloneLabelNodes(other), other.vertices[spokeIndex], other === cluster),
  );
  return [createElement("b", columnNames[spokeIndex]), ...rows];
}

// Highlights `activeCluster`, dims the others and shows the tooltip. Null resets all three.
function setHighlight(activeCluster) {
  for (const cluster of clusters) {
    for (const group of cluster.groups) {
      group.classList.toggle("highlighted", cluster === activeCluster);
      group.classList.toggle("dimmed", Boolean(activeCluster) && cluster !== activeCluster);
    }
  }
  tooltip.hidden = !activeCluster;
}

const clearHighlight = () => setHighlight(null);

// Shows the tooltip for `target` near the viewport position (x, y), or hides it if `target` is in no visible cluster.
function updateTooltip(target, x, y) {
  const cluster = findCluster(target);
  if (!cluster?.visible) return clearHighlight();
  tooltip.replaceChildren(...createTooltipContent(cluster, cluster.vertices.indexOf(target.closest("[data-value]"))));
  setHighlight(cluster);
  positionTooltip(tooltip, x, y);
}

function updateTooltipForFocus() {
  const focused = document.activeElement;
  const box = focused.getBoundingClientRect();
  const isInViewport = box.bottom > 0 && box.top < innerHeight;
  if (focused.matches(":focus-visible") && isInViewport) updateTooltip(focused, box.right, box.bottom);
  else clearHighlight();
}

function setVisibility(selectedClusters, visible) {
  for (const cluster of selectedClusters) {
    cluster.visible = visible;
    cluster.button.setAttribute("aria-pressed", visible);
    for (const group of cluster.groups) group.classList.toggle("hidden", !visible);
  }
  toggleAllButton.textContent = areAllVisible() ? "Hide all" : "Show all";
  updateTooltipForFocus();
}

function handlePointerEvent({ pointerType, target, clientX, clientY }) {
  lastInputType = pointerType;
  if (lastInputType === "touch") clearHighlight();
  else updateTooltip(target, clientX, clientY);
}

// Scrolling under a stationary mouse fires pointerover, but not pointermove.
for (const type of ["pointerdown", "pointermove", "pointerover"]) document.addEventListener(type, handlePointerEvent);
document.documentElement.addEventListener("pointerleave", () => {
  if (lastInputType !== "touch") clearHighlight();
});
radar.addEventListener("click", ({ target, clientX, clientY }) => {
  const cluster = findCluster(target);
  if (target === toggleAllButton) setVisibility(clusters, !areAllVisible());
  // Touch input has no hover, so a tap on a vertex shows the tooltip.
  else if (lastInputType === "touch" && target.closest("[data-value]")) updateTooltip(target, clientX, clientY);
  else if (cluster) setVisibility([cluster], !cluster.visible);
});
for (const type of ["focusin", "focusout", "scroll"]) {
  document.addEventListener(type, () => {
    if (lastInputType === "keyboard") updateTooltipForFocus();
  });
}
document.addEventListener("keydown", ({ key }) => {
  lastInputType = "keyboard";
  if (key === "Escape") clearHighlight();
});
