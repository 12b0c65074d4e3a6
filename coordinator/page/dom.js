// Brings the document up to date in place, so that a reader keeps their click, focus, selection and scrolling.
// Text from jobs is only ever put in text nodes and attributes, so none of it can become markup.

const SVG = "http://www.w3.org/2000/svg";
const drawnFrom = new WeakMap();

// `key` tells an element from its siblings. Children that are null, false or empty are left out.
export function h(tag, attributes, ...children) {
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  return { tag, attributes: attributes ?? {}, children: present.map((it) => (typeof it === "object" ? it : { text: String(it) })) };
}

export function render(parent, ...children) {
  patch(parent, h("", null, children).children);
}

function patch(parent, wanted) {
  const unused = new Map([...parent.childNodes].map((node) => [drawnFrom.get(node)?.key, node]));
  const seen = {};
  const nodes = wanted.map((child) => {
    const name = child.attributes?.key ?? child.attributes?.id;
    child.key = name === undefined ? `${child.tag} ${(seen[child.tag] = (seen[child.tag] ?? 0) + 1)}` : `${child.tag}:${name}`;
    const node = unused.get(child.key) ?? create(parent, child);
    unused.delete(child.key);
    update(node, child);
    return node;
  });
  unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else if (node.parentNode) move(node, next);
    else parent.insertBefore(node, next);
  }
}

// A node that is moved loses its focus and its selection.
function move(node, before) {
  const [focused, { anchorNode, anchorOffset, focusNode, focusOffset }] = [document.activeElement, getSelection()];
  node.parentNode.insertBefore(node, before);
  if (node.contains(focused)) focused.focus({ preventScroll: true });
  if (node.contains(anchorNode) && node.contains(focusNode)) getSelection().setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
}

function create(parent, { tag, text }) {
  if (!tag) return new Text(text);
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, child) {
  const before = drawnFrom.get(node)?.attributes;
  drawnFrom.set(node, child);
  if (!child.tag) return node.data === child.text || reword(node, child.text);
  for (const name in { ...before, ...child.attributes }) {
    const value = child.attributes[name];
    // Once a reader could have opened or closed it, that is theirs to say.
    if (name === "key" || value === before?.[name] || (name === "open" && before)) continue;
    if (name === "style") node.style.cssText = value ?? "";
    else if (value === undefined || value === null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, child.children);
}

// Word by word, since a selection outlives a change beside it.
function reword(node, text) {
  const [old, fresh] = [node.data, text].map((it) => it.split(/(\s+)/));
  while (old.length > 1 && fresh.length > 1 && old.at(-1) === fresh.at(-1)) [old, fresh].forEach((words) => words.pop());
  const paired = Math.min(old.length, fresh.length) - 1;
  [old, fresh].forEach((words) => words.push(words.splice(paired).join("")));
  let offset = 0;
  fresh.forEach((word, index) => {
    if (word !== old[index]) node.replaceData(offset, old[index].length, word);
    offset += word.length;
  });
}
