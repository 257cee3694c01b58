// Every node of the page is made here. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);
export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
export const icon = (name) => svg("svg", { "aria-hidden": "true" }, svg("use", { href: `#icon-${name}` }));

/** Attributes and children that are `false`, `null` or `undefined` are left out. */
function fill(node, attributes, children) {
  const isGiven = (value) => value !== false && value != null;
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) {
    if (isGiven(child)) node.append(child);
  }
  return node;
}

/** Text that has not changed keeps its selection, and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** As `setText`, for children. */
export function setChildren(node, children) {
  const old = node.childNodes;
  if (old.length !== children.length || children.some((child, index) => !child.isEqualNode(old[index]))) {
    node.replaceChildren(...children);
  }
}

/** The server's messages put flags and commands between backticks. */
export function withCode(text) {
  return text.split(/`([^`\n]+)`/).map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));
}

export function copyButton(label, getText) {
  const button = html("button", { type: "button", class: "quiet copy", "aria-label": label }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Plain HTTP to another machine has no `navigator.clipboard`.
    const focused = document.activeElement;
    const holder = document.body.appendChild(html("textarea", { class: "unseen", readonly: true }, text));
    holder.select();
    const isCopied = document.execCommand("copy");
    holder.remove();
    focused.focus();
    return isCopied;
  }
}
