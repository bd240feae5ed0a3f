// These functions build and update the pages' elements.
// Names and messages come from users, so they are only ever set as text.

const $ = (id) => document.getElementById(id);

// Return a new element. `tag` may end in classes, as in "p.note". Empty children are left out.
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children.filter(Boolean));
  return node;
}

// Give a list's item an identity, so that `fill` follows it when the list's order changes.
function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// Return a sentence's parts, with each flag as code.
function withFlags(text) {
  return text.split(/(--[a-z][a-z-]*[a-z])/).map((part, index) => (index % 2 ? element("code", part) : part));
}

// Make a node's content equal to `children`, touching only what differs.
// Replacing it all would drop the reader's selection and focus at every poll.
function fill(parent, ...children) {
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const nodes = children.filter(Boolean).map((child, index) => {
    const fresh = child instanceof Node ? child : new Text(child);
    const node = old.get(keyOf(fresh, index));
    old.delete(keyOf(fresh, index));
    return node ? copyInto(node, fresh) : fresh;
  });
  for (const node of old.values()) node.remove();
  if (nodes.every((node, index) => parent.childNodes[index] === node)) return;
  // Moving a node drops its selection and focus too, so the others move around the one in use.
  const holding = (inner) => nodes.findIndex((node) => node.contains(inner));
  const selection = getSelection();
  const held = holding(selection.isCollapsed ? document.activeElement : selection.anchorNode);
  if (held < 0) return parent.replaceChildren(...nodes);
  nodes[held].before(...nodes.slice(0, held));
  nodes[held].after(...nodes.slice(held + 1));
}

function copyInto(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  fill(node, ...fresh.childNodes);
  return node;
}
