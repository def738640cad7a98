// Redrawing in place. A node that has not changed stays, and with it the selection and the focus.

function patchText(node, text) {
  const old = node.data;
  const shorter = Math.min(old.length, text.length);
  let head = 0;
  let tail = 0;
  while (head < shorter && old[head] === text[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

function patchAttributes(node, fresh) {
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style") node.style.cssText = value; // the security policy forbids setting it as an attribute
    else node.setAttribute(name, value);
  }
}

function patchChildren(parent, children) {
  const olds = [...parent.childNodes];
  children.forEach((fresh, at) => {
    const old = olds[at];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Text) old.data === fresh.data || patchText(old, fresh.data);
    else {
      patchAttributes(old, fresh);
      patchChildren(old, [...fresh.childNodes]);
    }
  });
  for (const old of olds.slice(children.length)) old.remove();
}

const show = (parent, ...children) => patchChildren(parent, [...el("div", {}, ...children).childNodes]);

// A row must not move away from under the pointer, the keyboard's focus or a selection.
function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  // On a touch screen, what was last touched counts as hovered for ever.
  const isPointedAt = matchMedia("(hover: hover)").matches && part.querySelector("[data-request]:hover, [data-rank]:hover");
  return Boolean(isSelected || isPointedAt || part.querySelector("button:focus-visible"));
}
