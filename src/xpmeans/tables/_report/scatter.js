// Names the rows under the pointer in the scatter plot.
const MAX_POINTER_DISTANCE = 12; // in pixels
const MAX_TOOLTIP_ROWS = 5;

const scatterPlot = document.getElementById("scatter-plot");
const rowTooltip = document.getElementById("row-tooltip");
const rowMarker = document.getElementById("row-marker");
// Each is [x, y, cluster, name], with x and y in thousandths of the plot's width and height, from its top left corner.
const plottedRows = JSON.parse(scatterPlot.dataset.rows);

// Returns the rows at the position nearest to the viewport position (x, y), or none if it is too far.
function findNearestRows(x, y) {
  const { left, top, width, height } = scatterPlot.getBoundingClientRect();
  const distances = plottedRows.map(([rowX, rowY]) =>
    Math.hypot(left + (rowX * width) / 1000 - x, top + (rowY * height) / 1000 - y),
  );
  const minDistance = distances.reduce((a, b) => Math.min(a, b), MAX_POINTER_DISTANCE);
  return plottedRows.filter((_, index) => distances[index] === minDistance);
}

function updateRowTooltip({ target, clientX, clientY }) {
  const rows = scatterPlot.contains(target) ? findNearestRows(clientX, clientY) : [];
  rowTooltip.hidden = rowMarker.hidden = !rows.length;
  if (!rows.length) return;
  const lines = rows
    .slice(0, MAX_TOOLTIP_ROWS)
    .map(([, , cluster, name]) => createElement("div", createElement("b", name), createElement("span", `Cluster ${cluster}`)));
  if (rows.length > MAX_TOOLTIP_ROWS) lines.push(`and ${rows.length - MAX_TOOLTIP_ROWS} more`);
  rowTooltip.replaceChildren(...lines);
  rowMarker.style.left = `${rows[0][0] / 10}%`;
  rowMarker.style.top = `${rows[0][1] / 10}%`;
  positionTooltip(rowTooltip, clientX, clientY);
}

for (const type of ["pointerdown", "pointermove", "pointerover"]) document.addEventListener(type, updateRowTooltip);
document.addEventListener("scroll", () => (rowTooltip.hidden = rowMarker.hidden = true));
