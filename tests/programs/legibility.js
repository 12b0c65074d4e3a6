// For tests/page.rs: all that is hard to read on the page as it stands.
{
  const faults = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (element) => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  let seen = 0;
  while (texts.nextNode()) {
    const { data, parentElement } = texts.currentNode;
    if (!data.trim() || !parentElement.checkVisibility() || parentElement.closest("svg")) continue;
    seen += 1;
    const [darker, lighter] = [channels(getComputedStyle(parentElement).color), behind(parentElement)].map(luminance).sort((a, b) => a - b);
    if (lighter / darker < 4.5) faults.push(`too little contrast: ${data}`);
    for (const word of parentElement.closest("pre") ? [] : data.matchAll(/\b[A-Za-z]{2,14}\b/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) faults.push(`broken inside a word: ${word[0]}`);
    }
  }
  const cramped = [...document.querySelectorAll("td:last-child")].filter((cell) => cell.innerText && cell.clientWidth < 250);
  [...faults, ...cramped.map((cell) => `cramped: ${cell.innerText}`), ...(seen < 5 ? ["there is next to no text"] : [])];
}
