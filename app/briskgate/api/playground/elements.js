// Text from a model or the server only ever goes into text nodes, by way of this.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Makes the children of `shown` like those of `wanted`. What is there stays, and with it a
// selection, the focus, and a button that is being pressed.
export function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(child);
    else if (old.nodeName === "#text" && child.data?.startsWith(old.data)) old.appendData(child.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (old.nodeName !== "BUTTON") patch(old, child);
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

export function codeBlock(caption, text) {
  const code = element("code", {}, text);
  const button = element("button", { type: "button", onclick: () => copy(code, button) }, "Copy");
  return element("figure", {}, element("figcaption", {}, caption, button), element("pre", {}, code));
}

async function copy(code, button) {
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch { // over plain HTTP there is no clipboard
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
