"use strict";
// Helpers for the tooltips of the charts.
// Names and values are read from the DOM and written back only as text, never as HTML.
const VIEWPORT_MARGIN = 8; // in pixels
const TOOLTIP_OFFSET = 14; // from the pointer, in pixels

function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

// Returns the tooltip's CSS offset on one axis: after the pointer if it fits in the viewport, and otherwise before it.
function computeTooltipOffset(pointerPosition, tooltipSize, viewportSize) {
  const fitsAfter = pointerPosition + TOOLTIP_OFFSET + tooltipSize + VIEWPORT_MARGIN <= viewportSize;
  const start = fitsAfter ? pointerPosition + TOOLTIP_OFFSET : pointerPosition - TOOLTIP_OFFSET - tooltipSize;
  return `${Math.max(VIEWPORT_MARGIN, start)}px`;
}

// Moves the visible `element` next to the viewport position (x, y).
function positionTooltip(element, x, y) {
  element.style.left = "0"; // so that it is measured at its full width
  const { clientWidth, clientHeight } = document.documentElement;
  element.style.top = computeTooltipOffset(y, element.offsetHeight, clientHeight);
  element.style.left = computeTooltipOffset(x, element.offsetWidth, clientWidth);
}
